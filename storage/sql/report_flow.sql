-- Training rows by source, by their cluster at a layer, and by their cluster at the layer before.
WITH moves AS (
    SELECT representation, k, layer, source, cluster,
           lag(cluster) OVER (PARTITION BY representation, k, sample_id ORDER BY layer) AS before
    FROM assignments JOIN samples USING (run, sample_id)
    WHERE run = $1 AND NOT sweep AND split = 'train' AND layer NOT NULL
)
SELECT *, count(*) AS n FROM moves GROUP BY ALL ORDER BY ALL;
