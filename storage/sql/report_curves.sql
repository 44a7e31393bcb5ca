SELECT layer, epoch, split, measure, value
FROM (UNPIVOT (FROM funnel_curves WHERE run = $1) ON loss, cosine INTO NAME measure VALUE value)
ORDER BY ALL;
