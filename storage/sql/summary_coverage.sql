-- What the bundle answers itself, if it hands over the prompts that are far and the answers that are unsure.
SELECT target_accuracy, share, accuracy
FROM coverage
WHERE run = $1
ORDER BY target_accuracy;
