-- Each regime's routed system with the highest accuracy, or else chrF, and how many there were.
SELECT regime, partition_id, representation, layer, k, count(*) OVER (PARTITION BY regime) AS among
FROM (
    SELECT regime, partition_id, representation, layer, k,
           avg(score) FILTER (scorer != 'chrf') AS accuracy, avg(score) AS anything
    FROM answers
    WHERE run = $1 AND system = 'routed'
    GROUP BY ALL
)
QUALIFY row_number() OVER (PARTITION BY regime ORDER BY accuracy DESC, anything DESC, partition_id, layer) = 1
ORDER BY regime;
