-- Each cluster's commonest topic, and that topic's share of the cluster's rows that have a topic.
CREATE VIEW main.purity AS
WITH members AS (
    SELECT run, partition_id, split, cluster, topic, language,
           count(topic) OVER (PARTITION BY run, partition_id, split, cluster, topic) AS with_topic
    FROM main.assignments JOIN main.samples USING (run, sample_id)
),
clusters AS (
    SELECT run, partition_id, split, cluster,
           count(*) AS size,
           first(topic ORDER BY with_topic DESC, topic) AS topic,
           max(with_topic) / nullif(count(topic), 0) AS purity,
           count(DISTINCT language) AS languages
    FROM members
    GROUP BY ALL
)
SELECT p.* EXCLUDE (sweep), split, cluster, size, topic, purity, languages, sweep
FROM main.partitions p JOIN clusters USING (run, partition_id);

-- A partition's purity: the mean over its clusters, weighted by size.
CREATE VIEW main.partition_purity AS
SELECT run, partition_id, representation, layer, k, seed, reducer, split,
       sum(size)::BIGINT AS size, weighted_avg(purity, size) AS purity, sweep
FROM main.purity
GROUP BY ALL;
