"""What a person does on a page."""

from playwright.sync_api import expect

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def follow(scope, name):
    scope.get_by_role("link", name=name, exact=True).click()


def paste(control, text):
    """In Firefox, `fill` presses a key for each character, and Enter for a line break."""
    control.evaluate("(it, text) => (it.focus(), it.select(), document.execCommand('insertText', false, text))", text)


def say(page, text):
    """The answers, once they are complete."""
    turns = page.locator(".turn").count()
    paste(page.get_by_label("Message"), text)
    page.keyboard.press("Enter")
    turn = page.locator(".turn").nth(turns)
    expect(turn.get_by_role("button", name="Ask again")).to_be_visible()
    return turn.get_by_role("article")


def limit_answers(page, tokens):
    press(page, "Settings")
    page.get_by_label("Most tokens").fill(str(tokens))


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def unlock(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def alert(scope):
    return scope.get_by_role("alert")


def toast(page):
    return page.locator(".toast").last
