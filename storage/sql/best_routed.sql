-- Each regime's routed system with the highest accuracy, or else the highest score, and how many there were.
-- $2 lists the scorers that give partial credit. An accuracy on under a tenth of the rows decides nothing.
SELECT system, regime, partition_id, representation, layer, k, accuracy, anything,
       count(*) OVER (PARTITION BY regime) AS among
FROM (
    SELECT system, regime, partition_id, representation, layer, k,
           if(10 * count(*) FILTER (NOT list_contains($2, scorer)) >= count(*),
              avg(score) FILTER (NOT list_contains($2, scorer)), NULL) AS accuracy,
           avg(score) AS anything
    FROM answers
    WHERE run = $1 AND system = 'routed'
    GROUP BY ALL
)
QUALIFY row_number() OVER (PARTITION BY regime ORDER BY accuracy DESC, anything DESC, partition_id, layer) = 1
ORDER BY regime;
