-- The adjusted Rand index of `cluster` against `label`, for each run, partition_id, split and `against`.
CREATE MACRO stored.adjusted_rand(labelled) AS TABLE
WITH cells AS (
    SELECT run, partition_id, split, against, cluster, label, count(*) AS n FROM query_table(labelled) GROUP BY ALL
),
margins AS (
    SELECT *,
           sum(n) OVER (PARTITION BY run, partition_id, split, against, cluster) AS in_cluster,
           sum(n) OVER (PARTITION BY run, partition_id, split, against, label) AS with_label
    FROM cells
),
pairs AS (
    -- Ordered pairs of rows that share both, a cluster, a label, or just the split.
    SELECT run, partition_id, split, against,
           sum(n * (n - 1))::DOUBLE AS same_both,
           sum(n * (in_cluster - 1))::DOUBLE AS same_cluster,
           sum(n * (with_label - 1))::DOUBLE AS same_label,
           (sum(n) * (sum(n) - 1))::DOUBLE AS total
    FROM margins
    GROUP BY ALL
)
SELECT run, partition_id, split, against,
       CASE WHEN same_both = same_cluster AND same_both = same_label THEN 1.0
            ELSE (same_both - same_cluster * same_label / total)
                 / ((same_cluster + same_label) / 2 - same_cluster * same_label / total)
       END AS ari
FROM pairs;

-- Each partition against each label, over the rows that have that label.
CREATE VIEW main.ari AS
WITH labels AS (
    UNPIVOT (SELECT run, sample_id, split, source, nullif(language, 'unknown') AS language, format, topic FROM main.samples)
    ON source, language, format, topic INTO NAME against VALUE label
),
labelled AS (FROM main.assignments JOIN labels USING (run, sample_id))
SELECT p.* EXCLUDE (sweep), split, against, ari, sweep
FROM main.partitions p JOIN stored.adjusted_rand(labelled) USING (run, partition_id);
