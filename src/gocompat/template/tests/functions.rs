//! Each function, with Sprig's results.

use super::check;

#[test]
fn string_functions_match_sprig() {
    check(&[
        (
            r#"{{ hello }} {{ toString 1.5 }} {{ contains "b" "abc" }} {{ hasPrefix "b" "abc" }} {{ hasSuffix "c" "abc" }}"#,
            "Hello! 1.5 true false true",
        ),
        (
            r#"{{ trim " a " }} {{ trimAll "-_" "-_a-b_" }} {{ trimPrefix "0x" "0x0x1" }} {{ trimSuffix "i" "Gi" }}"#,
            "a a-b 0x1 G",
        ),
        (
            r#"{{ trunc 2 "abc" }} {{ trunc -2 "abc" }} {{ trunc 9 "abc" }} {{ substr 1 2 "abc" }} {{ substr -1 2 "abc" }} {{ substr 1 -1 "abc" }}"#,
            "ab bc abc b ab bc",
        ),
        (
            r#"{{ repeat 2.0 "ab" }} {{ replace "." "_" "5.15.0" }} {{ replace "" "-" "ab" }} {{ plural "gpu" "gpus" 2 }}"#,
            "abab 5_15_0 -a-b- gpus",
        ),
        (r#"{{ indent 1 "a\nb" }}{{ nindent 2 "c" }}"#, " a\n b\n  c"),
        (
            r#"{{ cat "a" nil 1 }} {{ quote "a\"" 1 }} {{ squote "a" nil }}"#,
            r#"a 1 "a\"" "1" 'a'"#,
        ),
        (
            r#"{{ splitList "," "a,,b" }} {{ (split "." "5.15")._1 }} {{ splitn "" 2 "abc" }} {{ join "-" (list 1 nil "a") }}"#,
            "[a  b] 15 map[_0:a _1:bc] 1-a",
        ),
        (
            r#"{{ toStrings (list 1 2) | typeOf }} {{ sortAlpha (list 10 9 "a") }}"#,
            "[]string [10 9 a]",
        ),
        (
            r#"{{ $l := splitList "," "b,a" }}{{ $_ := sortAlpha $l }}{{ $l }}"#,
            "[a b]",
        ),
    ]);
}

#[test]
fn word_functions_match_sprig() {
    check(&[
        (
            r#"{{ upper "aß" }} {{ lower "AÉ" }} {{ title "a b-c_d" }} {{ untitle "AB CD" }} {{ swapcase "aB" }}"#,
            "Aß aé A B-C_d aB cD Ab",
        ),
        (
            r#"{{ nospace " a b " }} {{ initials "graphics processing unit" }} {{ camelcase "numa_NODE-id" }}"#,
            "ab gpu NumaNodeId",
        ),
        (
            r#"{{ snakecase "PCIDeviceID" }} {{ snakecase "Gen4Lanes16x" }} {{ kebabcase "Tesla V100 (PCIe)" }}"#,
            "pci_device_id gen4_lanes_16x tesla-v100-(pc-ie)",
        ),
        (
            r#"{{ wrap 4 "ab cd efghij k" }}|{{ wrapWith 3 "/" "abcdefg h" }}"#,
            "ab\ncd\nefghij\nk|abc/def/g h",
        ),
        (
            r#"{{ abbrev 5 "abcdefg" }} {{ abbrevboth 5 8 "abcdefghijklmnop" }} {{ abbrev 3 "abcdefg" }}"#,
            "ab... ...fg... abcdefg",
        ),
    ]);
}

#[test]
fn list_functions_match_sprig() {
    check(&[
        (
            "{{ $l := list 1 2 3 }}{{ first $l }} {{ last $l }} {{ rest $l }} {{ initial $l }} {{ reverse $l }} {{ first list }}",
            "1 3 [2 3] [1 2] [3 2 1] <no value>",
        ),
        (
            "{{ $a := list 1 }}{{ $b := append $a 2 }}{{ $c := append $a 3 }}{{ $a }}{{ $b }}{{ $c }}{{ prepend $b 0 }}",
            "[1][1 2][1 3][0 1 2]",
        ),
        (
            r#"{{ concat (until 2) (list "a") }} {{ compact (list 0 "" "a") }} {{ without (list 1 2 1) 1 }} {{ chunk 2 (until 3) }}"#,
            "[0 1 a] [a] [2] [[0 1] [2]]",
        ),
        (
            r#"{{ uniq .pci.device | len }} {{ uniq (list 1 (add 1) 1 "1") }} {{ has 2 (list 2) }} {{ has (add 2) (list 2) }}"#,
            "3 [1 1 1] true false",
        ),
        (
            r#"{{ slice (until 4) 1 3 }} {{ slice (until 4) "2" }} {{ slice list 5 }}"#,
            "[1 2] [2 3] <no value>",
        ),
    ]);
}

#[test]
fn dict_functions_match_sprig() {
    check(&[
        (
            r#"{{ $d := dict "a" 1 2 3 "c" }}{{ $d }} [{{ get $d "z" }}] {{ hasKey $d "2" }} {{ pick $d "a" "z" }} {{ omit $d "a" }}"#,
            "map[2:3 a:1 c:] [] true map[a:1] map[2:3 c:]",
        ),
        (
            r#"{{ pluck "a" (dict "a" 1) dict (dict "a" 2) }} {{ keys (dict "a" 1) (dict "b" 2) }} {{ values (dict "a" 1) }}"#,
            "[1 2] [a b] [1]",
        ),
        (
            r#"{{ $d := dict "a" (dict "b" 1) }}{{ dig "a" "b" 0 $d }} {{ dig "x" "b" "none" $d }}"#,
            "1 none",
        ),
        (
            r#"{{ merge (dict "a" 1 "b" 0 "c" (dict "x" 1)) (dict "a" 2 "b" 2 "c" (dict "x" 2 "y" 2)) }}"#,
            "map[a:1 b:2 c:map[x:1 y:2]]",
        ),
        (
            r#"{{ mergeOverwrite (dict "a" 1 "b" 1 "c" (dict "x" 1)) (dict "a" 0 "c" (dict "y" 2)) }}"#,
            "map[a:0 b:1 c:map[x:1 y:2]]",
        ),
    ]);
}

#[test]
fn a_dict_changes_for_all_who_hold_it() {
    check(&[
        (
            "{{ $n := dict }}{{ range .pci.device }}{{ $_ := set $n .vendor (add1 (get $n .vendor)) }}{{ end }}{{ $n }}",
            "map[10de:2 8086:1]",
        ),
        (
            r#"{{ $a := dict "k" 1 }}{{ $l := list $a }}{{ $c := deepCopy $l }}{{ $_ := unset $a "k" }}{{ $l }} {{ $c }}"#,
            "[map[]] [map[k:1]]",
        ),
        (
            r#"{{ $a := dict }}{{ $b := $a }}{{ $_ := merge $b (dict "k" 1) $b }}{{ $a }}"#,
            "map[k:1]",
        ),
        (
            r#"{{ $d := dict "a" 1 "b" 2 }}{{ range $k, $v := $d }}{{ $_ := unset $d "b" }}{{ $k }}{{ end }}{{ $d }}"#,
            "abmap[a:1]",
        ),
    ]);
}

#[test]
fn maths_functions_match_sprig() {
    check(&[
        (
            r#"{{ int "0x10" }} {{ int "010" }} {{ int "08" }} {{ int64 "3.0" }} {{ int64 "3.5" }} {{ int 3.9 }} {{ int true }}"#,
            "16 8 0 3 0 3 1",
        ),
        (
            r#"{{ atoi "010" }} {{ atoi "99999999999999999999" }} {{ float64 "1e3" }} {{ float64 "x" }} {{ toDecimal "755" }}"#,
            "10 9223372036854775807 1000 0 493",
        ),
        (
            r#"{{ add "1" 2 3 }} {{ sub 1 3 }} {{ mul 2 "x" }} {{ div -7 2 }} {{ mod -7 2 }} {{ max 1 "5" }} {{ min 1 -1 }}"#,
            "6 -2 0 -3 -1 5 -1",
        ),
        ("{{ add1 9223372036854775807 }}", "-9223372036854775808"),
        (
            "{{ addf 0.1 0.2 }} {{ add1f 1.5 }} {{ subf 1 0.9 }} {{ mulf 1.1 1.1 }} {{ divf 2 3 }} {{ maxf 1 2.5 }} {{ minf 1 2.5 }}",
            "0.3 2.5 0.1 1.21 0.6666666666666667 2.5 1",
        ),
        (
            r#"{{ floor -1.5 }} {{ ceil "1.2" }} {{ round 2.345 1 }} {{ round -2.2 0 }} {{ round 2.3 0 0.2 }}"#,
            "-2 2 2.3 -3 3",
        ),
        (
            r#"{{ until -2 }} {{ untilStep 0 7 3 }} {{ untilStep 0 7 0 }} {{ seq 3 }}|{{ seq 2 0 }}|{{ seq 0 2 5 }} {{ duration "3605" }}"#,
            "[0 -1] [0 3 6] [] 1 2 3|2 1 0|0 2 4 1h0m5s",
        ),
    ]);
}

#[test]
fn flow_and_type_functions_match_sprig() {
    check(&[
        (
            r#"{{ default "d" "" }} {{ 5 | default 1 }} {{ empty list }} {{ coalesce 0 "" "c" }} {{ all 1 0 }} {{ any 1 0 }} {{ ternary "y" "n" false }}"#,
            "d 5 true c false true n",
        ),
        (
            r#"{{ typeOf (add 1) }} {{ kindOf .pci }} {{ typeIs "int" 1 }} {{ kindIs "slice" list }} {{ typeIsLike "semver.Version" (semver "1") }}"#,
            "int64 map true true true",
        ),
        (
            r#"{{ deepEqual (dict "a" (list 1)) (dict "a" (list 1)) }} {{ deepEqual (until 1) (list 0) }}"#,
            "true false",
        ),
    ]);
}

#[test]
fn json_functions_match_sprig() {
    check(&[
        (
            r#"{{ toJson (dict "b" (list 1 2.5 1e21 nil) "a" "<") }} {{ toRawJson "<" }} {{ mustToJson .pci.none }}"#,
            r#"{"a":"\u003c","b":[1,2.5,1e+21,null]} "<" null"#,
        ),
        (
            r#"{{ toPrettyJson (dict "a" (list 1) "b" dict) }} {{ mustToPrettyJson list }} [{{ toJson (float64 "nan") }}]"#,
            "{\n  \"a\": [\n    1\n  ],\n  \"b\": {}\n} [] []",
        ),
        (
            r#"{{ (fromJson `{"a": [1000000]}`).a }} {{ fromJson "{" }} {{ mustFromJson "1" | typeOf }}"#,
            "[1e+06] <no value> float64",
        ),
    ]);
}

#[test]
fn regex_functions_match_sprig() {
    check(&[
        (
            r#"{{ regexMatch `^\d+$` "12" }} {{ regexMatch "(" "(" }} {{ mustRegexMatch "a" "b" }} {{ regexFind "[0-9]+" "a12b3" }}"#,
            "true false false 12",
        ),
        (
            r#"{{ regexFindAll "[0-9]" "1a2b3" 2 }} {{ regexSplit "-+" "-a--b" -1 }} {{ regexSplit "" "abc" 2 }} {{ regexQuoteMeta "a.b-c" }}"#,
            r"[1 2] [ a b] [a bc] a\.b-c",
        ),
        (
            r#"{{ regexReplaceAll "(?P<n>a)(b)" "xab" "${2}$n $1x$$" }} {{ regexReplaceAll "a*" "baac" "-" }} {{ regexReplaceAllLiteral "a" "ab" "$0" }}"#,
            "xba $ -b-c- $0b",
        ),
    ]);
}

#[test]
fn encoding_and_path_functions_match_sprig() {
    check(&[
        (
            r#"{{ b64enc "ab" }} {{ b64dec "YW\nI=" }} {{ b32enc "ab" }} {{ b32dec "MFRA====" }} {{ adler32sum "ab" }}"#,
            "YWI= ab MFRA==== ab 19267780",
        ),
        (
            r#"{{ sha1sum "a" | trunc 8 }} {{ sha256sum "a" | trunc 8 }} {{ sha512sum "a" | trunc 8 }}"#,
            "86f7e437 ca978112 1f40fc92",
        ),
        (
            r#"{{ base "/a/b/" }} {{ dir "/a/b/c" }} {{ clean "a//../../b/." }} {{ ext "a.b/c.ko" }} {{ isAbs "a" }} {{ base "" }}"#,
            "b /a/b ../b .ko false .",
        ),
    ]);
}

#[test]
fn semver_functions_match_sprig() {
    check(&[
        (
            r#"{{ $v := semver "v1.02-rc.1+b" }}{{ $v }} {{ $v.Major }}{{ $v.Minor }}{{ $v.Patch }} {{ $v.Prerelease }} {{ $v.Metadata }} {{ $v.Original }}"#,
            "1.2.0-rc.1+b 120 rc.1 b v1.02-rc.1+b",
        ),
        (
            r#"{{ $v := semver "1.2.3" }}{{ $v.IncMinor }} {{ $v.Compare (semver "1.10") }} {{ semver "1.2.3-0" | $v.GreaterThan }}"#,
            "1.3.0 -1 true",
        ),
        (
            r#"{{ semverCompare ">=5.4" "5.15.0-91-generic" }} {{ semverCompare ">=5.4-0" "5.15.0-91-generic" }}"#,
            "false true",
        ),
        (
            r#"{{ range list "^1.2" "~1.2" "1.x" "*" "!=1.3" ">1.3" "<=1.3" "1 - 1.3" ">1, <2" "<1 || =1.3.4" }}{{ semverCompare . "1.3.4" }} {{ end }}"#,
            "true false true true false false true true false true ",
        ),
    ]);
}
