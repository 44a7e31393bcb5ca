-- How long a run with one set of experts trained, and whether training still helped at its end.
WITH settings AS (
    SELECT (config ->> '$.experts.batch_size')::INTEGER AS batch_size,
           (config ->> '$.experts.steps')::INTEGER AS steps,
           (config ->> '$.experts.total_steps')::INTEGER AS total_steps
    FROM runs
    WHERE run = $1
),
trained AS (SELECT DISTINCT system, expert, path, steps, levelled FROM adapters WHERE run = $1)
SELECT batch_size, steps, total_steps,
       (SELECT sum(steps)::INTEGER FROM trained WHERE system = 'routed' AND regexp_matches(expert, '^(c\d+|trunk)$')) AS taken,
       -- A conversation is one example, however many rows it gives.
       (SELECT greatest(count(DISTINCT unit), count(*) FILTER (NOT list_contains(history ->> '$[*].role', 'assistant')))
        FROM samples WHERE run = $1 AND split = 'train') AS examples,
       (SELECT bool_and(levelled) FROM trained WHERE system = 'routed') AS levelled,
       (SELECT min(reason) FROM choices WHERE run = $1 AND setting = 'total steps') AS reason
FROM settings;
