SELECT source, count(*) AS "rows", count(*) FILTER (split = 'train') AS train,
       count(*) FILTER (split = 'validation') AS validation, count(*) FILTER (split = 'test') AS test,
       string_agg(DISTINCT format, ', ' ORDER BY format) AS formats, count(DISTINCT language) AS languages,
       count(*) FILTER (language_detected) AS "language detected", count(DISTINCT topic) AS topics,
       string_agg(DISTINCT tagger, ', ' ORDER BY tagger) AS "topics from"
FROM samples
WHERE run = $1
GROUP BY source
ORDER BY source;
