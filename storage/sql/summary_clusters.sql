-- What each cluster of a run holds, over all splits.
WITH members AS (
    SELECT representation, layer, k, cluster, topic, language
    FROM assignments JOIN samples USING (run, sample_id)
    WHERE run = $1 AND NOT sweep
),
shares AS (
    SELECT representation, layer, k, cluster, kind, label, count(*) AS n,
           count(*) / sum(count(*)) OVER (PARTITION BY representation, layer, k, cluster, kind) AS share
    FROM (UNPIVOT members ON topic, language INTO NAME kind VALUE label)
    GROUP BY representation, layer, k, cluster, kind, label
)
SELECT representation, layer, k, cluster, sum(n) FILTER (kind = 'topic')::BIGINT AS "rows",
       string_agg(format('{} {:.0f}%', label, 100 * share), ', ' ORDER BY n DESC, label)
           FILTER (kind = 'topic' AND share >= 0.1) AS topics,
       string_agg(format('{} {:.0f}%', label, 100 * share), ', ' ORDER BY n DESC, label)
           FILTER (kind = 'language' AND share >= 0.1) AS languages
FROM shares
GROUP BY representation, layer, k, cluster
ORDER BY representation, layer, k, cluster;
