/* The share of test turns that reach an expert of their topic. The fallback counts as a miss. */
SELECT metadata ->> 'turn' AS turn, count(*) AS rows,
       round(avg((s.topic = p.topic AND NOT fallback)::INT), 3) AS reached,
       round(avg(fallback::INT), 3) AS fell_back
FROM routes r
JOIN samples s USING (run, sample_id)
JOIN purity p ON (p.run, p.partition_id, p.cluster, p.split) = (r.run, r.partition_id, r.cluster, 'train')
WHERE s.split = 'test'
GROUP BY ALL ORDER BY ALL;
