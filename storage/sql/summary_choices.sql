-- What a run chose for itself, among the other candidates.
SELECT setting, value, round(score, 3) AS score, if(chosen, 'yes', '') AS chosen, reason,
       (SELECT max(k) FROM answers WHERE run = $1 AND system = 'routed') AS k  -- names the experts
FROM choices
WHERE run = $1
ORDER BY setting = 'k', setting, try_cast(value AS DOUBLE), value;
