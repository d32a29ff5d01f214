"""What a chat model is asked for when guessing is timed."""

_PROSE = (
    "The harbour town woke slowly in winter. Before sunrise the fishermen walked down to there boats, "
    "carrying lamps and flasks of tea, and the baker opened her shutters to let the heat escape. By eight "
    "the children were climbing the hill to school, past the old lighthouse, which had not been lit for "
    "twenty years. Most visiters came in summer and saw none of this. They bought postcards, ate ice cream "
    "on the pier, and left on the evening train, convinced that nothing ever happend there."
)
_NOTICE = (
    "The library will be closed on Monday for repairs to the roof. Books that are due on Monday may be "
    "returned the next day without a fine. The reading room and the children's corner will open again at "
    "nine, and the evening talk on local history will take place as planned. We are sorry for any trouble "
    "that this causes, and thank you for your patience."
)
_CODE = """\
def count_words(path):
    d = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                d[word] = d.get(word, 0) + 1
    return sorted(d.items(), key=lambda pair: pair[1], reverse=True)"""
_SETTINGS = """\
{
  "name": "weather-station",
  "port": 8080,
  "debug": false,
  "sensors": ["temperature", "humidity", "wind"],
  "storage": {"folder": "readings", "keep_days": 30},
  "alerts": {"frost": true, "storm": true}
}"""

EDITS = {
    "Replacing a word": f"{_PROSE}\n\nRepeat that text word for word, but with 'bus' in place of 'train'.",
    "Correcting a text": f"Correct the spelling of this text. Change nothing else.\n\n{_PROSE}",
    "Changing a day": f"Rewrite this notice with Thursday in place of Monday.\n\n{_NOTICE}",
    "Renaming a variable": f"Rename the variable d to counts. Give only the code.\n\n```python\n{_CODE}\n```",
    "Changing a setting": f"Set the port to 9000. Give only the JSON.\n\n```json\n{_SETTINGS}\n```",
}
FREE_WRITING = {
    "Writing a story": "Write a short story about a robot that learns to paint.",
    "Answering a question": "How do vaccines work?",
}
