-- What K, the reducer and the seed change, if a run varies any of them.
SELECT representation, layer, k, reducer, seeds, round(purity, 3) AS "topic purity", round(purity_min, 3) AS lowest,
       round(purity_max, 3) AS highest, round(ari_language, 3) AS "ARI language", round(stability, 3) AS stability
FROM sensitivity
WHERE run = $1 AND split = 'test'
  AND (SELECT count(DISTINCT (k, seed, reducer)) > 1 FROM partitions WHERE run = $1)
ORDER BY ALL;
