SELECT partition_id, representation, layer, k, cluster, size, topic, purity, languages
FROM purity
WHERE run = $1 AND NOT sweep AND split = 'train' AND purity NOT NULL
ORDER BY k, layer, representation, cluster;
