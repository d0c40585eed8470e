//! The template language, with Go's results.

use super::check;

#[test]
fn text_and_trimming_work_as_in_go() {
    check(&[
        ("a {{- 1 -}}  b {{-2}}", "a1b -2"),
        ("a\n{{- /* note */}}\nb{{/* }} */ -}}\nc", "a\nbc"),
        (
            r#"{{ "}}" }}{{ `a\n"b` }}{{ "\x41\303\251\u00e9" }}{{ 'a' }}"#,
            r#"}}a\n"bAéé97"#,
        ),
        (
            "{{ 0x1f }} {{ 017 }} {{ 1_000 }} {{ 1e6 }} {{ 2.50 }} {{ +0b11 }} {{ 1 | }}",
            "31 15 1000 1e+06 2.5 3 1",
        ),
    ]);
}

#[test]
fn blocks_and_variables_work_as_in_go() {
    check(&[
        (
            "{{ range .cpu.cpuid }}{{ .Name }}=true\n{{ end }}",
            "AVX=true\nAVX2=true\n",
        ),
        (
            "{{ range $i, $d := .pci.device }}{{ if eq $i 1 }}{{ continue }}{{ end }}{{ $i }}{{ $d.vendor }} {{ end }}",
            "010de 210de ",
        ),
        (
            "{{ range 5 }}{{ if eq . 2 }}{{ break }}{{ end }}{{ . }}{{ end }}",
            "01",
        ),
        ("{{ range .pci.none }}x{{ else }}none{{ end }}", "none"),
        (
            "{{ range $k, $v := index .pci.device 1 }}{{ $k }}={{ $v }} {{ end }}",
            "class=0200 device=1572 vendor=8086 ",
        ),
        (
            "{{ $n := 0 }}{{ range .pci.device }}{{ $n = add1 $n }}{{ $n := 9 }}{{ end }}{{ $n }}",
            "3",
        ),
        (
            r#"{{ if 0 }}a{{ else if "" }}b{{ else }}c{{ end }}{{ with 0 }}{{ else with 7 }}{{ . }}{{ end }}"#,
            "c7",
        ),
        (
            r#"{{ define "t" }}<{{ . }}{{ $ }}>{{ end }}{{ template "t" 1 }}{{ template "t" }}{{ block "b" 2 }}{{ . }}{{ end }}"#,
            "<11><<no value><no value>>2",
        ),
    ]);
}

#[test]
fn index_gives_the_zero_value_for_a_missing_key() {
    check(&[
        (
            r#"[{{ index .pci.device 1 "sriov_totalvfs" }}] {{ index .pci "usb" }} {{ index . "usb" }} {{ index (dict) "a" }}"#,
            "[] [] map[] <no value>",
        ),
        (
            r#"{{ (index .pci.device 0).device }} {{ len (index . "usb" "device") }} {{ index "a" 0 }}"#,
            "20b0 0 97",
        ),
    ]);
}

#[test]
fn logic_and_comparison_work_as_in_go() {
    check(&[
        (
            r#"{{ and 1 0 (fail "x") }} {{ or 0 "b" (fail "x") }} {{ 3 | and 1 }} {{ not "" }}"#,
            "0 b 3 true",
        ),
        (
            r#"{{ eq 2 1 2 }} {{ ne "a" "b" }} {{ lt 1 (add 1 1) }} {{ le 2.0 1.5 }} {{ gt "10" "9" }} {{ ge 1 1 }} {{ eq nil 1 }}"#,
            "true true true false false true false",
        ),
    ]);
}

#[test]
fn values_print_as_in_go() {
    check(&[
        (
            "{{ .cpu }} {{ list 1 nil 2.5 true }} {{ 123456789.0 }} {{ 0.00001 }} {{ 708437041023646.25 }}",
            "map[cpuid:[map[Name:AVX] map[Name:AVX2]]] [1 <nil> 2.5 true] 1.23456789e+08 1e-05 7.084370410236462e+14",
        ),
        (
            r#"{{ print 1 2 "a" 3 nil }}|{{ println 1 "a" }}"#,
            "1 2a3 <nil>|1 a\n",
        ),
        (
            r#"{{ printf "%04x|%-4s|%+d|%6.2f|%e|%.3g|%q|%c|%U|%T|%#v" 255 "ab" 3 3.14159 1500.0 1234.5 "é\t" 65 233 1 "a" }}"#,
            r#"00ff|ab  |+3|  3.14|1.500000e+03|1.23e+03|"é\t"|A|U+00E9|int|"a""#,
        ),
        (
            r#"{{ printf "%[2]s %[1]s" "a" "b" }} {{ printf "%*d%%" 3 7 }} {{ printf "%.2s % x" "abc" "hi" }} {{ printf "%02d" (list 1 2) }}"#,
            "b a   7% ab 68 69 [01 02]",
        ),
        (
            r#"{{ printf "%d %s" "16" }} {{ printf "a" 1 }}"#,
            "%!d(string=16) %!s(MISSING) a%!(EXTRA int=1)",
        ),
        (
            r#"{{ html "<a&'>" }} {{ js "a='b'" }} {{ urlquery "a b/c" }}"#,
            r"&lt;a&amp;&#39;&gt; a\u003D\'b\' a+b%2Fc",
        ),
    ]);
}
