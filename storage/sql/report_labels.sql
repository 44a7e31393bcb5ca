-- The values of the samples' column $2, the most common first.
SELECT label
FROM (UNPIVOT (SELECT language, format, topic, source FROM samples WHERE run = $1) ON * INTO NAME kind VALUE label)
WHERE kind = $2 AND label != ''
GROUP BY label
ORDER BY count(*) DESC, label;
