-- What it took to train each system.
SELECT system, representation, layer, k, regime, part, steps, round(seconds)::INTEGER AS seconds
FROM compute
WHERE run = $1
ORDER BY ALL;
