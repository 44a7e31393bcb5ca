-- On the test split where there is one, and against the labels that have more than one value.
WITH varied AS (
    UNPIVOT (
        SELECT count(DISTINCT source) AS source, count(DISTINCT language) AS language,
               count(DISTINCT format) AS format, count(DISTINCT topic) AS topic
        FROM samples WHERE run = $1
    ) ON * INTO NAME against VALUE labels
)
SELECT partition_id, p.representation, p.layer, p.k, split, size, purity, against, ari
FROM partition_purity p JOIN ari USING (run, partition_id, split) JOIN varied USING (against)
WHERE run = $1 AND labels > 1
  AND split = (SELECT if(bool_or(split = 'test'), 'test', 'train') FROM samples WHERE run = $1)
ORDER BY p.k, p.layer, p.representation, against;
