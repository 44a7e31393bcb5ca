SELECT partition_id, p.representation, p.layer, p.k, sample_id, round(x, 2) AS x, round(y, 2) AS y, cluster
FROM points p JOIN assignments USING (run, partition_id, sample_id)
WHERE run = $1
ORDER BY p.k, p.layer, p.representation, sample_id;
