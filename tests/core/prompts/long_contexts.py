"""Long contexts of related sentences with one deciding sentence, for tests and benchmarks."""

import random

from tests.fakes import make_item

CITIES = ["Leeds", "Oslo", "Porto", "Graz", "Turin", "Ghent", "Lyon", "Brno", "Cork", "Riga"]
LANGUAGES = {
    "English": {
        "products": ["lamps", "chairs", "rugs", "kettles", "mirrors", "desks"],
        "distractors": [
            "Shop {shop} in {city} sells {product}, and restocks them every {days} days. ",
            "Customers of shop {shop} can return {product} within {days} days. ",
            "The delivery of {product} from shop {shop} to {city} takes {days} days. ",
            "Shop {shop} gives a warranty of {days} months on {product}. ",
        ],
        "question": "How long can I return {product} to shop {shop}?",
        "response": "You have {days} days to bring them back.",
        "fact": "At shop {shop}, returns of {product} are accepted for {days} days only. ",
    },
    "Chinese": {
        "products": ["台灯", "椅子", "地毯", "水壶", "镜子", "书桌"],
        "distractors": [
            "{shop}号店出售{product}并且每{days}天补货一次。",
            "{shop}号店的顾客可以在{days}天内退回{product}。",
            "从{shop}号店配送{product}需要{days}天。",
            "{shop}号店为{product}提供{days}个月的保修。",
        ],
        "question": "在{shop}号店买的{product}多久之内可以退货",
        "response": "您有{days}天的时间。",
        "fact": "{shop}号店只在{days}天内接受{product}的退货。",
    },
}


def make_long_item(seed, language, sentence_count, chunked=False):
    """Return an item and the deciding sentence, which is at a random index of its context.

    The deciding sentence paraphrases the question and usually contradicts the response.
    """
    rng, templates = random.Random(seed), LANGUAGES[language]

    def sample_fields():
        fields = {"shop": rng.randint(100, 499), "days": rng.randint(2, 60)}
        return fields | {"city": rng.choice(CITIES), "product": rng.choice(templates["products"])}

    sentences = [
        rng.choice(templates["distractors"]).format(**sample_fields())
        for _ in range(sentence_count)
    ]
    fields = sample_fields()
    fact = templates["fact"].format(**fields | {"days": rng.randint(2, 60)})
    sentences.insert(rng.randrange(sentence_count + 1), fact)
    chunk_size = 5 if chunked else len(sentences)
    context = tuple(
        "".join(sentences[start : start + chunk_size])
        for start in range(0, len(sentences), chunk_size)
    )
    question, response = (templates[name].format(**fields) for name in ("question", "response"))
    return make_item(input=question, response=response, context=context), fact.strip()
