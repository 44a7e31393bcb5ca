-- A run's median timings. Each pooler is timed separately, and the machine's speed drifts in between. So a
-- prefill is compared with the unrouted one of its own round, and its time is that ratio times the median of
-- all unrouted ones. "raw ms" is the median as it was measured.
WITH timings AS (
    SELECT *,
           milliseconds / any_value(milliseconds) FILTER (method = 'none')
               OVER (PARTITION BY partition_id, stage, prompt_tokens, repeat) AS ratio,
           median(milliseconds) FILTER (method = 'none') OVER (PARTITION BY stage, prompt_tokens) AS unrouted
    FROM latency
    WHERE run = $1
)
SELECT stage, prompt_tokens AS tokens, method, engine,
       round(median(coalesce(ratio * unrouted, milliseconds)), 3) AS "median ms",
       round(median(ratio), 3) AS "x no routing", round(median(milliseconds), 3) AS "raw ms"
FROM timings
GROUP BY stage, prompt_tokens, method, engine
ORDER BY stage != 'prefill', stage, tokens, method != 'none', method;
