SELECT system, representation, layer, k, regime, source, scorer, n, failed, score, ci_low, ci_high
FROM scores
WHERE run = $1
ORDER BY regime NULLS FIRST, system = 'routed', system, representation, layer, k, source = 'overall', source, scorer;
