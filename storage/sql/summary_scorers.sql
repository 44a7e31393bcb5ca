-- The scorer that each source's test questions got.
SELECT source, format, scorer, count(DISTINCT sample_id) AS questions
FROM answers JOIN samples USING (run, sample_id)
WHERE run = $1
GROUP BY ALL
ORDER BY ALL;
