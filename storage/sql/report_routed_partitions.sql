-- The partitions whose experts answered the test questions. A run that writes a bundle has at most one.
SELECT DISTINCT representation, layer, k
FROM assignments
WHERE run = $1 AND partition_id IN (SELECT partition_id FROM answers WHERE run = $1 AND system = 'routed');
