-- A run's median timings. A prefill is compared with the unrouted one of its own round.
WITH timings AS (
    SELECT *, milliseconds / any_value(milliseconds) FILTER (method = 'none')
        OVER (PARTITION BY partition_id, stage, prompt_tokens, repeat) AS ratio
    FROM latency
    WHERE run = $1
)
SELECT stage, prompt_tokens AS tokens, method, engine, round(median(milliseconds), 3) AS "median ms",
       round(median(ratio), 3) AS "x no routing"
FROM timings
GROUP BY stage, prompt_tokens, method, engine
ORDER BY stage != 'prefill', stage, tokens, method != 'none', method;
