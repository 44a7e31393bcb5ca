-- A run's scores over all sources.
SELECT system, representation, layer, k, regime, scorer AS measure, n AS questions, failed,
       format('{:.3f}', score) AS score, format('{:.3f} to {:.3f}', ci_low, ci_high) AS "95% interval"
FROM scores
WHERE run = $1 AND source = 'overall'
ORDER BY scorer, scores.score DESC, system, representation, layer, k, regime;
