"""Short ways to ask, for the tests of scripts and traces."""


def user(content):
    return [{"role": "user", "content": content}]


def said(llm, question="Hi"):
    return "".join(llm.generate(user(question), temp=0))
