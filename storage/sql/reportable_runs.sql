-- The runs that have results to show, the latest first.
SELECT run_id, run FROM stored.runs WHERE flow IN ('study', 'latency') ORDER BY started DESC, run_id DESC;
