"""A web page, without the furniture of its site."""

import re

import webencodings

from ring_jax.corpus.readers import fields
from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages import elements, tree
from ring_jax.corpus.readers.pages.page import MAX_TREE_BYTES, Page, markup_of
from ring_jax.corpus.readers.pages.source import Source
from ring_jax.corpus.readers.pages.tree import Element, classes, text_of

_ROLES = {"navigation", "banner", "contentinfo", "search", "dialog", "alertdialog", "tablist", "toolbar"}
_FURNITURE = re.compile(
    r"(?:site|page|main|top|md|wy|theme)?[-_]?(?:nav|navbar|navigation|sidebar|header|footer|breadcrumbs?|pagination|toc)"
    r"|(?:cookie|consent|gdpr)[-_]?(?:banner|bar|notice|consent|popup)|skip[-_]?(?:link|to-content)"
    r"|sphinxsidebar|toctree-wrapper|indextable|genindex-jumpbox|modindex-jumpbox|nav(?:header|footer)"
    r"|comments[-_](?:area|section|wrapper|container)|comment[-_]?(?:list|form|respond)|disqus_thread|respond"
    r"|page-metadata|(?:share|social)[-_](?:buttons|links|icons)|related[-_](?:posts|articles)|newsletter[-_]signup",
    re.I,
)
_IN_MAIN = "ancestor::*[self::main or @role='main']"
_IN_CONTENT = "ancestor::*[self::article or self::section or self::blockquote]"
_OF_A_READER = ".//form|.//textarea|.//*[not(self::span)][contains(concat(' ', @class), ' comment')]"
_SITE_NAME = re.compile(r" [|—–·] ")


def read(file: File) -> Page:
    text = markup_of(file, MAX_TREE_BYTES, _declared_encoding)
    root = tree.parse(text)
    links = root.xpath("//link[@rel='canonical']/@href") + root.xpath("//meta[@property='og:url']/@content")
    title = _SITE_NAME.split("".join(map(text_of, root.xpath("head/title[1]"))))[0]
    mains = root.xpath(f"//*[self::main or @role='main'][not({_IN_MAIN})]")
    main = mains[0] if len(mains) == 1 else root
    # A header may hold the page's title, or the site's name.
    headings = filter(None, map(text_of, root.iter("h1")))
    title = next((heading for heading in headings if not title or title.startswith(f"{heading} - ")), title)
    for element in [one for one in main.iterdescendants() if isinstance(one.tag, str) and _is_furniture(one)]:
        element.tag = "template"
    blocks = elements.blocks_of(main, Source(text), is_the_file=True)
    return Page(blocks, spare_title=title, url=next(filter(None, map(fields.url, links)), None))


def _declared_encoding(data: bytes) -> str | None:
    head = tree.parse(data[:4096].decode("latin-1"))
    names = head.xpath("//meta/@charset") + re.findall(r"charset=\W?([\w-]+)", " ".join(head.xpath("//meta/@content")))
    encoding = webencodings.lookup(names[0]) if names else None
    return encoding and encoding.codec_info.name


def _is_furniture(element: Element) -> bool:
    if element.tag == "nav" or element.get("role") in _ROLES:
        return True
    if element.tag == "h1":  # `read` has taken it for the title, unless it names the site.
        return bool(element.xpath(f"ancestor::header[not({_IN_CONTENT} or {_IN_MAIN})]"))
    # Inside the content, or with no link to lead elsewhere, these are its title, byline and notes.
    if element.tag in ("header", "footer", "aside") and not element.xpath(_IN_CONTENT):
        return element.tag == "footer" or (_has_link(element) and not element.xpath(_IN_MAIN))
    # A section's id is made of its heading, which may well be "Navigation".
    is_box = element.tag in ("div", "ul", "ol", "table", "a", "aside", "footer", "form") and "section" not in classes(
        element
    )
    names = filter(_FURNITURE.fullmatch, [*classes(element), element.get("id", "")])
    is_named = is_box and any("header" not in name or _has_link(element) for name in names)  # Or it heads a card.
    if is_box and "menu" in classes(element):  # Unless it is a restaurant's.
        is_named = "".join("".join(map(text_of, element.iter("a"))).split()) == "".join(text_of(element).split())
    if "comments" in (*classes(element), element.get("id")):  # Unless it is a manual's section on comments in code.
        return bool(element.xpath(_OF_A_READER))
    return is_named and not element.xpath(".//h1|.//article[not(contains(@class, 'comment'))]")


def _has_link(element: Element) -> bool:
    return bool(element.xpath("descendant-or-self::a[@href]"))
