"""Reading HTML as a browser would."""

from html.parser import HTMLParser

MARKUP = """<img src=x onerror="document.title='ran'"></pre><b id="loose">$x^2$ & 'more'"""


class Page(HTMLParser):
    """``text`` is what a reader sees, with single spaces; ``tags`` is every element's name."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._pieces = [], [], []
        self.feed(html.rpartition("</style>")[2])
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.append(dict(attrs))

    def handle_data(self, data):
        self._pieces.append(data)
