-- On the test split unless it is too small to tell, and against the labels that vary there.
WITH shown AS (
    SELECT if(count(*) FILTER (split = 'test') >= 30, 'test', 'train') AS split FROM samples WHERE run = $1
),
topics AS (
    SELECT count(*) AS n FROM samples JOIN shown USING (split) WHERE run = $1 AND topic NOT NULL GROUP BY topic
),
varied AS (
    UNPIVOT (
        SELECT count(DISTINCT source) AS source, count(DISTINCT language) AS language,
               count(DISTINCT format) AS format, count(DISTINCT topic) AS topic
        FROM samples JOIN shown USING (split) WHERE run = $1
    ) ON * INTO NAME against VALUE labels
)
SELECT partition_id, p.representation, p.layer, p.k, split, size, purity, against, ari,
       (SELECT max(n) / sum(n) FROM topics) AS floor
FROM partition_purity p JOIN shown USING (split) JOIN ari USING (run, partition_id, split) JOIN varied USING (against)
WHERE run = $1 AND NOT p.sweep AND labels > 1
ORDER BY p.k, p.layer, p.representation, against;
