-- Whether a run's partitions follow topic or language, on the test split.
SELECT p.representation, p.layer, p.k, round(any_value(p.purity), 3) AS "topic purity",
       round(any_value(ari) FILTER (against = 'topic'), 3) AS "ARI topic",
       round(any_value(ari) FILTER (against = 'language'), 3) AS "ARI language",
       round(any_value(ari) FILTER (against = 'source'), 3) AS "ARI source"
FROM partition_purity p JOIN ari USING (run, partition_id, split)
WHERE run = $1 AND NOT p.sweep AND split = 'test'
GROUP BY ALL
ORDER BY ALL;
