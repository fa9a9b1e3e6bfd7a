"""The `chat` workload's prompts: everyday requests of several kinds, each of which calls for a long answer."""

CHAT_PROMPTS = (
    "Explain to a curious twelve-year-old why the sea is salty while most lakes are not. Go into detail.",
    "Write a Python function that merges overlapping intervals, with a docstring and an example, and explain how it "
    "works.",
    "Write an email to my landlord. The heating has failed three times this month, I have already phoned twice, and I "
    "would like a repair date and some money off the rent. Be firm but polite.",
    "Tell me a story about a night-shift baker who finds a stranger's notebook in a sack of flour.",
    "I have never run before and want to finish a 5 km race in ten weeks. Give me a week-by-week training plan.",
    "A tank holds 600 litres. One pipe fills it in 20 minutes, another in 30, and a drain empties it in 60. How long "
    "does it take to fill with all three open? Show every step, and then check the answer.",
    "Compare PostgreSQL and SQLite for a small company's internal tools. When should I choose each of them?",
    "What were the main causes of the Industrial Revolution, and why did it begin in Britain?",
)
