-- The study's record, or else that of the latency flow.
SELECT run, run_id, state, error, strftime(started, '%Y-%m-%d %H:%M UTC') AS started,
       config ->> '$.backbone.model' AS model, config ->> '$.judge.model' AS judge, (config ->> '$.seed')::BIGINT AS seed
FROM stored.latest
WHERE run = $1
ORDER BY flow != 'study'
LIMIT 1;
