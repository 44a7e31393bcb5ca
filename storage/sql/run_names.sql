-- The runs that have results to show, the latest first.
SELECT run FROM stored.latest WHERE flow IN ('study', 'latency') GROUP BY run ORDER BY max(started) DESC;
