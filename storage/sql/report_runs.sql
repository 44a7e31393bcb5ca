-- The records of the study and of the latency flow, the study first.
SELECT run, run_id, flow, state, error, strftime(started, '%Y-%m-%d %H:%M UTC') AS started,
       config ->> '$.backbone.model' AS model, config ->> '$.judge.model' AS judge, seed, bundle,
       list_filter(config ->> '$.sources[*].path', lambda path: path NOT NULL) AS files
FROM stored.latest
WHERE run = $1 AND flow IN ('study', 'latency')
ORDER BY flow != 'study';
