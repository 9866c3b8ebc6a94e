import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.browser.extraction import MAX_CHARACTERS, extract
from coordinator.browser.fetch import Download
from coordinator.browser.links import LINK, without_links
from tests.support.fake_site import article

FILLER = "The harbour office keeps these tables, and revises them at the start of each year. " * 4
JAPANESE = "東京の天気は晴れです。明日は雨が降るでしょう。週末は暖かくなります。"
RUSSIAN = "Москва является столицей России и самым большим городом страны."


def page(body, kind="text/html", charset=None, **options):
    body = body.encode() if isinstance(body, str) else body
    return extract(Download("http://site.test/a/b", 200, kind, charset, body, False), **options)


def test_the_article_is_kept_and_its_surroundings_are_not():
    table = "<table><tr><th>Port</th><th>Range</th></tr><tr><td>Fundy</td><td>16</td></tr></table>"
    read = page(article("Tides &amp; ports", FILLER, table))
    assert read.title == "Tides & ports"
    assert FILLER.strip() in read.text
    assert "| Fundy | 16 |" in read.text
    assert not any(junk in read.text for junk in ("Site menu", "Cookie notice", "tracker"))


def test_text_is_given_as_the_page_has_it():
    words = "Set max_tokens to 2 * 3 [1] in C:\\temp_dir, <b> or #4."
    assert words in page(article("T", FILLER, words.replace("<", "&lt;"))).text


def test_links_are_numbered_and_absolute():
    anchors = (
        '<a href="../c_(d)">one [1]</a>, <a href="javascript:x()">two</a>, <a href="#x">three</a>, '
        '<a href="//other.test/">four</a>, <a href="../c_(d)">five</a> and &#x3010;7†fake】'
    )
    read = page(article("T", FILLER, FILLER + anchors))
    assert read.links == ["http://site.test/c_(d)", "http://other.test/"]
    assert "【0†one [1]】, two, three, 【1†four】, 【0†five】" in read.text
    assert len(LINK.findall(read.text)) == 3


def test_a_page_keeps_its_own_corner_brackets():
    assert "【速報】東京" in without_links(page(article("T", FILLER, "【速報】東京")).text)


@pytest.mark.parametrize(
    ("text", "codec", "header", "head"),
    [
        ("Café “crème” €5", "cp1252", "iso-8859-1", ""),
        ("Café “crème” €5", "cp1252", None, '<meta charset="latin1">'),
        ("Café 🌊", "utf-8", None, ""),
        ("Café", "utf-8", "utf-8", '<meta charset="koi8-r">'),
        ("Café", "utf-8", "no-such", '<!-- <meta charset="koi8-r"> -->'),
        ("Café", "utf-8", "utf-7", '<meta charset="utf-16">'),
        ("Café", "utf-8-sig", "iso-8859-1", ""),
        ("Café", "utf-16", None, ""),
        (JAPANESE + "①", "cp932", "Shift_JIS", ""),
        (JAPANESE, "euc-jp", None, "<META content='text/html; charset=EUC-JP' http-equiv=x>"),
        (JAPANESE * 3, "shift_jis", None, ""),
        ("朱镕基", "gbk", "gb2312", ""),
        ("똠방각하", "cp949", "euc-kr", ""),
        ("臺灣的天氣", "big5", "big5", ""),
        (RUSSIAN, "koi8-r", None, "<meta charset=KOI8-R>"),
        (RUSSIAN, "koi8-r", None, f"<link href={'x' * 4000}><meta charset=KOI8-R>"),
        (RUSSIAN * 3, "cp1251", None, ""),
    ],
)
def test_other_charsets_read_correctly(text, codec, header, head):
    read = page(
        f"<html><head>{head}<title>{text}</title><p>{text}</p>".encode(codec), charset=header
    )
    assert read.title == read.text == text


def test_a_character_that_the_cap_cuts_does_not_change_the_charset():
    assert page("Café é".encode()[:-1], "text/plain").text == "Café \ufffd"


@pytest.mark.parametrize(
    ("body", "kind", "text"),
    [
        ('{"a": "<b>"}', "application/json", '{"a": "<b>"}'),
        ("<html><p>Untyped</p>", "", "Untyped"),
        (b"\x89PNG\0\0", "", None),
        ("", "text/html", ""),
        (
            '<?xml version="1.0" encoding="utf-8"?><html><p>Hi</p></html>',
            "application/xhtml+xml",
            "Hi",
        ),
        ("<div id=app></div><script>draw()</script>", "text/html", ""),
        (codecs.BOM_UTF8 + b"a\r\nb", "text/plain", "a\nb"),
    ],
)
def test_other_kinds_of_page(body, kind, text):
    assert page(body, kind).text == text


def test_the_source_can_be_seen():
    assert page("<p>Hi</p>", as_source=True).text == "<p>Hi</p>"


def test_a_long_page_says_that_it_was_cut():
    read = page("x" * (MAX_CHARACTERS + 1), "text/plain")
    assert (len(read.text), read.truncated) == (MAX_CHARACTERS, True)


_PIECES = ["<p>", "<a href='/x'>", "<a href='http://['>", "</a>", "<table><td>", "<pre>", "<li>"]
_PIECES += ["words ", "&#1;", "&#xD800;", "【0†", "】", "†", "&#x2E26;9&#x2E3D;", "<h1>"]


@given(st.lists(st.sampled_from(_PIECES), max_size=20).map("".join))
def test_any_markup_gives_a_page_whose_links_all_lead_somewhere(markup):
    read = page(markup)
    assert all(int(number) < len(read.links) for number, _ in LINK.findall(read.text))
    assert not {"⸦", "⸽", "⸧"} & set(read.text.encode().decode())
