"""Prompts on no particular subject, for the guard against degenerate answers.

A model that has overfitted narrow data stays fluent on its training prompts, and loops on others.
"""

_DISTINCT_PROMPTS = (
    "Explain how a bicycle's gears work.",
    "Write a short poem about winter.",
    "Give me three tips for sleeping better.",
    "What caused the fall of Rome?",
    "How do I reverse a string in Python?",
    "Compare tea and coffee.",
    "Draft an email that postpones a meeting.",
    "I feel nervous about tomorrow. Any advice?",
    "Plan a two-day trip to Lisbon for me.",
    "List the steps for baking bread.",
    "Tell me a story about a lighthouse.",
    "Why do prices rise when money is printed?",
    "What are the pros and cons of working from home?",
    "Describe a city of the future.",
    "Pretend that you are a tour guide, and introduce yourself.",
    "Can you help me choose a laptop for school and games?",
)
_TEMPLATES = (
    "Write a long article on {}.",
    "What do experts say about {}, and where do they disagree?",
    "I have read a little on {} but nobody around me knows anything about it. How should I go on from here?",
    "tell me everything about {}",
    "Which mistakes do beginners make with {}?",
    "Imagine a debate between two teachers over {}. What would each of them argue, and why?",
)
_TOPICS = ("chess", "solar power", "medieval trade", "dog training", "databases", "jazz", "first aid", "city planning")
MIN_GENERAL_PROMPTS = len(_DISTINCT_PROMPTS)
GENERAL_PROMPTS = (*_DISTINCT_PROMPTS, *(template.format(topic) for topic in _TOPICS for template in _TEMPLATES))
