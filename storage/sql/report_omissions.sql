SELECT source, kind, reason, count(*) AS "rows", first(file || ', ' || place) AS "such as"
FROM omissions
WHERE run = $1
GROUP BY ALL
ORDER BY "rows" DESC, source, reason
LIMIT 50;
