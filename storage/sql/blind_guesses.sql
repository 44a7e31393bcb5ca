-- Whether each test row's gold answer is the most common one among its source's training rows.
-- For multiple choice, that is the most common position.
WITH golds AS (
    SELECT sample_id, source, format, split, unit,
           if(format = 'mcq', list_position(choices, answer)::VARCHAR, answer) AS gold
    FROM samples
    WHERE run = $1
),
commonest AS (
    SELECT source, format, mode(gold ORDER BY gold) AS guess FROM golds WHERE split = 'train' GROUP BY ALL
)
SELECT sample_id, unit, coalesce(gold = guess, false)::DOUBLE AS score
FROM golds LEFT JOIN commonest USING (source, format)
WHERE split = 'test';
