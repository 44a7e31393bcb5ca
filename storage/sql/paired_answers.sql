-- Each baseline's score beside the routed system's, question by question.
SELECT rival.scorer, rival.system, unit, routed.score AS routed, rival.score AS rival
FROM answers routed JOIN answers rival USING (run, sample_id) JOIN samples USING (run, sample_id)
WHERE run = $1 AND routed.system = 'routed' AND rival.system != 'routed'
ORDER BY rival.scorer, rival.system, sample_id;
