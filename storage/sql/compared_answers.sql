-- One routed system's answers, and each baseline's answers to the same questions. Of a baseline's variants,
-- the one that adapts the same blocks with the same K is taken, where there is one.
WITH routed AS (
    FROM answers
    WHERE run = $1 AND system = 'routed' AND partition_id IS NOT DISTINCT FROM $2
      AND regime IS NOT DISTINCT FROM $3 AND layer IS NOT DISTINCT FROM $4
),
rivals AS (
    SELECT rival.*
    FROM routed JOIN answers rival USING (run, sample_id)
    WHERE rival.system != 'routed' AND (rival.system = 'previous' OR coalesce(rival.k = routed.k, true))
    QUALIFY row_number() OVER (
        PARTITION BY rival.system, sample_id
        ORDER BY rival.regime = routed.regime DESC, rival.layer = routed.layer DESC, rival.layer
    ) = 1
)
SELECT system, regime, sample_id, unit, expert, a.answer, scorer, score
FROM (FROM routed UNION ALL BY NAME FROM rivals) a JOIN samples USING (run, sample_id)
ORDER BY system, sample_id;
