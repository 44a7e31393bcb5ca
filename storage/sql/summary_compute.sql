-- What it took to train each system.
SELECT concat_ws(' ', system, representation, 'L' || layer, 'k' || k, regime) AS system, part, steps,
       round(seconds)::INTEGER AS seconds
FROM compute
WHERE run = $1
ORDER BY 1, part;
