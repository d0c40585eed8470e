use super::*;

#[test]
fn patterns_mean_what_they_mean_in_go() {
    for (pattern, hit, miss) in [
        ("b+", "abbc", "ac"),
        (r"^\d$", "7", "٧"),
        (r"^[^\D]$", "7", "٧"),
        (r"^\w$", "_", "é"),
        (r"^\s$", "\t", "\u{b}"),
        (r"\bx", "éx", "ax"),
        (r"^\Qa.b*\E+$", "a.b**", "axb*"),
        (r"\Q(a", "(a", "a"),
        ("a{", "a{", "a"),
        ("^a{,2}$", "a{,2}", "aa"),
        ("^a{02}$", "a{02}", "aa"),
        ("^a{1, 2}$", "a{1, 2}", "aa"),
        ("^a{2,3}?$", "aaa", "a"),
        ("^[[:alpha:]]$", "a", "é"),
        ("^[[:^digit:]x]$", "a", "1"),
        ("^[a[]$", "[", "b"),
        ("^[]a]$", "]", "b"),
        ("^[a&&b]$", "&", "c"),
        ("^[a~~b]$", "~", "c"),
        ("^[+--]$", ",", "."),
        (r"^[\w-.]$", "-", ","),
        (r"\<a\>\_\ ", "<a>_ ", "a"),
        (r"^\101\x42\x{43}\0$", "ABC\0", "ABC"),
        (r"^\p{^Greek}\pL$", "aα", "αα"),
        ("(?P<n>a)(?<n>b)(?P<1>c)", "abc", "ab"),
        ("(?i)^a(?-i:b)$", "Ab", "AB"),
        ("a #b", "a #b", "a"),
    ] {
        let regex = compile(pattern).unwrap();
        assert!(regex.is_match(hit), "{pattern} on {hit}");
        assert!(!regex.is_match(miss), "{pattern} on {miss}");
    }
}

#[test]
fn groups_keep_their_names() {
    let captures = compile(r"(?P<major>\d+)\.").unwrap().captures("v6.1");
    assert_eq!(&captures.unwrap()["major"], "6");
}

#[test]
fn what_go_refuses_is_refused_in_one_line_that_names_the_cause() {
    for (pattern, cause) in [
        ("(a\n", "unclosed group"),
        ("*.so", "missing expression"),
        ("[a", "missing closing ]"),
        ("[z-a]", "range"),
        ("a++", "follows another"),
        ("a{1001}", "above 1000"),
        (r"(a)\1", r"invalid escape \1"),
        (r"\u0041", r"invalid escape \u"),
        ("a\\", "backslash"),
        ("(?!a)", "look-ahead"),
        ("(?x)a", "flags"),
        ("[[:vowel:]]", "unknown class"),
        (r"(\pL{1000}){1000}", "compiles to more than"),
        (&"a".repeat(MAX_PATTERN_BYTES + 1), "longer than"),
    ] {
        let error = compile(pattern).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains('\n'), "{error}");
    }
}

#[test]
fn a_pattern_prints_and_compares_as_written() {
    let pattern: Pattern = serde_json::from_str(r#""^\\d""#).unwrap();
    assert_eq!(pattern.to_string(), r"^\d");
    assert_eq!(pattern, r"^\d".parse().unwrap());
    assert!(serde_json::from_str::<Pattern>(r#""(""#).is_err());
}
