-- How far two partitions agree that differ only in their seed.
CREATE VIEW main.stability AS
WITH labelled AS (
    SELECT run, a.partition_id, s.split, b.seed AS against, a.cluster, b.cluster AS label
    FROM main.assignments a
    JOIN main.assignments b USING (run, sample_id, representation, k, reducer)
    JOIN main.samples s USING (run, sample_id)
    WHERE a.layer IS NOT DISTINCT FROM b.layer AND a.seed < b.seed
)
SELECT run, representation, layer, k, reducer, split, seed, against AS other_seed, ari
FROM main.partitions JOIN stored.adjusted_rand(labelled) USING (run, partition_id);

-- Each setting's figures over its seeds.
CREATE VIEW main.sensitivity AS
WITH languages AS (SELECT run, partition_id, split, ari FROM main.ari WHERE against = 'language'),
figures AS (
    SELECT run, representation, layer, k, reducer, split, count(*) AS seeds, avg(p.purity) AS purity,
           min(p.purity) AS purity_min, max(p.purity) AS purity_max, avg(ari) AS ari_language
    FROM main.partition_purity p LEFT JOIN languages USING (run, partition_id, split)
    GROUP BY ALL
),
agreement AS (
    SELECT run, representation, layer, k, reducer, split, avg(ari) AS stability FROM main.stability GROUP BY ALL
)
SELECT f.*, stability
FROM figures f LEFT JOIN agreement a
ON (f.run, f.representation, f.layer, f.k, f.reducer, f.split)
   IS NOT DISTINCT FROM (a.run, a.representation, a.layer, a.k, a.reducer, a.split);
