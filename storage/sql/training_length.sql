-- How long a run with one set of experts trained, and whether training still helped at its end.
WITH settings AS (
    SELECT (config ->> '$.experts.batch_size')::INTEGER AS batch_size,
           (config ->> '$.experts.steps')::INTEGER AS steps,
           (config ->> '$.experts.total_steps')::INTEGER AS total_steps,
           config ->> '$.experts.recipe' AS recipe
    FROM runs
    WHERE run = $1
),
trained AS (SELECT DISTINCT system, expert, path, steps, kept_step, train_rows, validation_loss FROM adapters WHERE run = $1),
-- A checkpoint is validated once per pass, so only a longer training has two to compare.
checked AS (
    SELECT system, kept_step, t.steps
    FROM trained t, settings
    WHERE t.steps * batch_size > train_rows AND validation_loss NOT NULL
      AND (system = 'single_adapter' OR (system = 'routed' AND recipe = 'shared' AND regexp_matches(expert, '^c\d+$')))
)
SELECT batch_size, steps, total_steps,
       (SELECT sum(steps)::INTEGER FROM trained WHERE system = 'routed' AND regexp_matches(expert, '^(c\d+|trunk)$')) AS taken,
       -- A conversation is one example, however many rows it gives.
       (SELECT greatest(count(DISTINCT unit), count(*) FILTER (NOT list_contains(history ->> '$[*].role', 'assistant')))
        FROM samples WHERE run = $1 AND split = 'train') AS examples,
       (SELECT count(*) FROM checked) AS checked,
       (SELECT count(*) FROM checked WHERE kept_step = steps) AS best_at_end
FROM settings;
