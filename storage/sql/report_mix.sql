-- Each cluster's training rows by language and by format.
SELECT partition_id, cluster, kind, label, count(*) AS n
FROM (
    UNPIVOT (
        SELECT partition_id, cluster, language, format
        FROM assignments JOIN samples USING (run, sample_id) WHERE run = $1 AND NOT sweep AND split = 'train'
    ) ON language, format INTO NAME kind VALUE label
)
GROUP BY ALL
ORDER BY ALL;
