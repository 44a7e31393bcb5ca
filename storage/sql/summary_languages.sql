-- A run's scores by language, if its test questions have several.
SELECT system, representation, layer, k, regime, language, scorer, n, failed, score
FROM language_scores
WHERE run = $1
QUALIFY count(DISTINCT language) FILTER (language != 'unknown') OVER () > 1
ORDER BY scorer, language = 'unknown', language, system != 'routed', system, representation, layer, k, regime;
