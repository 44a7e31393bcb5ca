-- Over several seeds, their mean.
SELECT layer, epoch, split, measure, avg(value) AS value
FROM (UNPIVOT (FROM funnel_curves WHERE run = $1) ON loss, cosine INTO NAME measure VALUE value)
GROUP BY ALL
ORDER BY ALL;
