-- Each baseline's score beside one routed system's, question by question. Of a baseline's variants, the one
-- that adapts the same blocks with the same K is taken, where there is one.
WITH routed AS (
    FROM answers WHERE run = $1 AND partition_id = $2 AND regime = $3 AND layer IS NOT DISTINCT FROM $4
),
rivals AS (
    SELECT rival.scorer, rival.system, rival.regime, sample_id, routed.score AS routed, rival.score AS rival
    FROM routed JOIN answers rival USING (run, sample_id)
    WHERE rival.system != 'routed' AND coalesce(rival.k = routed.k, true)
    QUALIFY row_number() OVER (
        PARTITION BY rival.system, sample_id
        ORDER BY rival.regime = routed.regime DESC, rival.layer = routed.layer DESC, rival.layer
    ) = 1
)
SELECT scorer, system, regime, unit, routed, rival
FROM rivals JOIN samples USING (sample_id)
WHERE run = $1 AND routed NOT NULL AND rival NOT NULL
ORDER BY scorer, system, sample_id;
