-- Requests to the tagger and the judge that gave nothing to count.
SELECT asked, failure, count(*) AS "rows", min(sample_id) AS "for example", arg_min(detail, sample_id) AS detail
FROM (
    SELECT run, 'tagger' AS asked, sample_id, failure, detail FROM tags
    UNION ALL
    SELECT run, 'judge', sample_id, failure, reason FROM answers
)
WHERE run = $1 AND failure NOT NULL
GROUP BY asked, failure
ORDER BY asked, failure;
