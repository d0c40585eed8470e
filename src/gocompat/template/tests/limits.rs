//! No template can panic, hang, or use up memory or stack.

use std::rc::Rc;

use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::{Data, Template, check, check_fails, render};
use crate::gocompat::template::{
    functions,
    heap::Heap,
    limits::{MAX_ELSE_CHAIN, MAX_SOURCE},
    value::{MapType, Value},
};

const TOO_LONG: &str = "longer than 1048576 bytes";
const TOO_MANY_STEPS: &str = "more than 5000000 steps";
const TOO_MUCH_MEMORY: &str = "bytes of values";

/// Runs `test` with the stack that tokio gives its threads.
fn on_small_stack(test: impl FnOnce() + Send + 'static) {
    let thread = std::thread::Builder::new().stack_size(2 << 20);
    thread.spawn(test).unwrap().join().unwrap();
}

#[test]
fn the_source_and_the_output_are_bounded() {
    assert_eq!(render(&"a".repeat(MAX_SOURCE)).unwrap().len(), MAX_SOURCE);
    check_fails(&"a".repeat(MAX_SOURCE + 1), "longer than 65536 bytes");
    check_fails("{{ range 1000000 }}abcdefgh{{ end }}", TOO_LONG);
}

#[test]
fn a_whole_kernel_config_fits_the_limits() {
    let option = |at| [("Name", format!("OPTION_{at}")), ("Value", "y".into())];
    let items = (0..20_000).map(|at| option(at).map(|(k, v)| (k.to_owned(), v)).into());
    let data = Data::from([("kernel".into(), [("config".into(), items.collect())].into())]);
    let source = r#"{{ $names := list }}{{ $seen := dict }}
        {{- range .kernel.config }}
          {{- $name := regexReplaceAll "_+" (lower .Name) "-" }}
          {{- $names = append $names $name }}{{ $_ := set $seen $name .Value }}
          {{- printf "config.%s=%s\n" $name .Value }}
        {{- end }}count={{ $names | sortAlpha | len }}-{{ len $seen }}"#;
    let output = Template::compile(source)
        .unwrap()
        .render(&data)
        .text
        .unwrap();
    assert!(output.ends_with("config.option-19999=y\ncount=20000-20000"));
}

#[test]
fn work_is_bounded_however_it_is_spent() {
    for source in [
        "{{ range 9223372036854775807 }}{{ end }}",
        "{{ define `t` }}{{ if . }}{{ template `t` (sub . 1) }}{{ template `t` (sub . 1) }}\
         {{ end }}{{ end }}{{ template `t` 60 }}",
        "{{ uniq (until 100000) }}",
        "{{ $s := repeat 1000000 `a` }}{{ range 100000 }}{{ if eq $s $s }}{{ end }}{{ end }}",
        "{{ $l := list }}{{ range 60 }}{{ $l = list $l $l }}{{ end }}{{ deepEqual $l $l }}",
        "{{ regexMatch `(a|b){1000}c` (repeat 1000000 `a`) }}",
        "{{ regexFindAll `.*b|a` (repeat 100000 `a`) -1 }}",
        "{{ range 100000 }}{{ $_ := regexMatch (print `a{1000}` .) `` }}{{ end }}",
    ] {
        check_fails(source, TOO_MANY_STEPS);
    }
}

#[test]
fn no_value_outgrows_its_limit() {
    for source in [
        "{{ repeat 9223372036854775807 `ab` }}",
        "{{ seq 9223372036854775807 }}",
        "{{ indent 9223372036854775807 `a` }}",
        r#"{{ nindent 1000000 (repeat 1000000 "\n") }}"#,
        "{{ replace `` (repeat 1000000 `a`) (repeat 1000000 `a`) }}",
        "{{ join (repeat 1000000 `a`) (until 1000) }}",
        "{{ wrapWith 1 (repeat 1000000 `a`) (repeat 1000 `a`) }}",
        "{{ regexReplaceAll `.+` (repeat 10000 `a`) (repeat 10000 `$0`) }}",
        "{{ printf `%999999d` (until 1000) }}",
        "{{ $s := `a` }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}",
        "{{ $s := `a` }}{{ range 99 }}{{ $s = b64enc $s }}{{ end }}",
        "{{ $l := list }}{{ range 60 }}{{ $l = list $l $l }}{{ end }}{{ toJson $l }}",
    ] {
        check_fails(source, TOO_LONG);
    }
    for source in [
        "{{ until 9223372036854775807 }}",
        "{{ splitList `` (repeat 1000000 `a`) }}",
        "{{ $l := list 1 }}{{ range 99 }}{{ $l = concat $l $l }}{{ end }}",
        "{{ $l := list }}{{ range 999999 }}{{ $l = append $l 1 }}{{ end }}",
    ] {
        check_fails(source, "more than 100000 items");
    }
    check_fails("{{ printf `%99999999999999999999d` 1 }}", "at most");
    check_fails("{{ printf `%.999999f` 1.0 }}", "at most");
    check_fails(&format!("{{{{ mulf{} }}}}", " 1e300".repeat(99)), "digits");
    check_fails("{{ regexMatch (repeat 99999 `a`) `a` }}", "longer than");
    check_fails(r"{{ regexMatch `\pL{1000}` `a` }}", "compiles to more than");
    check_fails("{{ regexFind (repeat 5000 `(a?)`) `a` }}", "groups");
}

#[test]
fn all_values_together_are_bounded() {
    for source in [
        "{{ $l := list }}{{ range 999 }}{{ $l = append $l (repeat 1000000 `a`) }}{{ end }}",
        "{{ $d := dict }}{{ range 999999 }}{{ $_ := set $d (print .) dict }}{{ end }}",
        "{{ $l := list }}{{ range 60 }}{{ $l = list $l $l }}{{ end }}{{ deepCopy $l }}",
        r#"{{ fromJson (print "[" (repeat 140000 `{"":0},`) "0]") }}"#,
    ] {
        check_fails(source, TOO_MUCH_MEMORY);
    }
}

#[test]
fn deep_source_is_refused_before_the_stack_runs_out() {
    on_small_stack(|| {
        let nested = |open: &str, middle: &str, close: &str, depth| {
            format!("{}{middle}{}", open.repeat(depth), close.repeat(depth))
        };
        let parentheses = |depth| format!("{{{{{}}}}}", nested("not (", "1", ")", depth));
        let chain = |length, last: &str| {
            let branches = "{{else if 0}}".repeat(length);
            format!("{{{{if 0}}}}{branches}{{{{else}}}}{last}{{{{end}}}}")
        };
        check_fails(&nested("{{if 1}}", "", "{{end}}", 4_000), "depth");
        check_fails(&parentheses(10_000), "depth");
        check_fails(&chain(MAX_ELSE_CHAIN + 1, ""), "else branches");

        check(&[(&nested("{{if 1}}", &parentheses(20), "{{end}}", 60), "true")]);
        let deepest = nested("{{with 1}}", &parentheses(48), "{{end}}", 49);
        let in_block = format!(
            "{{{{block `b` 1}}}}{}{{{{end}}}}",
            chain(MAX_ELSE_CHAIN, &deepest)
        );
        check(&[(&in_block, "true")]);
    });
}

#[test]
fn recursion_is_refused_before_the_stack_runs_out() {
    on_small_stack(|| {
        let json = format!("{}{}", "[".repeat(127), "]".repeat(127));
        let deep = format!("{}fromJson `{json}`{}", "not (".repeat(97), ")".repeat(97));
        for (open, close) in [("", ""), ("{{range 1}}", "{{end}}")] {
            let body = format!("{{{{{deep}}}}}{open}{{{{template `t`}}}}{close}");
            let source = format!("{{{{define `t`}}}}{body}{{{{end}}}}{{{{template `t`}}}}");
            check_fails(&source, "more than 200 deep");
        }
        check_fails(
            "{{ fromJson (print (repeat 9999 `[`) (repeat 9999 `]`)) }}",
            "recursion",
        );
    });
}

#[test]
fn a_deep_or_circular_value_cannot_overflow_the_stack() {
    on_small_stack(|| {
        let deep = "{{ $l := list }}{{ range 100000 }}{{ $l = list $l }}{{ end }}{{ len $l }}";
        check(&[(deep, "1")]);
        let circles =
            "{{ $a := dict }}{{ $_ := set $a `k` $a }}{{ $b := dict }}{{ $_ := set $b `k` $b }}";
        for action in [
            "$a",
            "toJson $a",
            "deepCopy $a",
            "deepEqual $a $b",
            "merge $a $b",
        ] {
            check_fails(&format!("{circles}{{{{ {action} }}}}"), "holds itself");
        }
    });
}

#[test]
fn a_dict_that_holds_itself_is_freed() {
    let heap = Heap::default();
    let dict = heap.map(MapType::Dict).unwrap();
    heap.insert(&dict, "k".into(), Value::Map(Rc::clone(&dict)))
        .unwrap();
    let weak = Rc::downgrade(&dict);
    drop((dict, heap));
    assert!(weak.upgrade().is_none());
}

fn function_names() -> Vec<&'static str> {
    let mut names: Vec<_> = functions::names().collect();
    names.sort_unstable();
    names
}

const ARGUMENTS: &[&str] = &[
    "0",
    "1",
    "-1",
    "7",
    "9223372036854775807",
    "(int `-9223372036854775808`)",
    "1e308",
    "nil",
    "(float64 `nan`)",
    "``",
    "`é中 é-É1éééé`",
    "`%[1]*.*q%-+# 09v%é`",
    "`1.x - 2`",
    "$d",
    "$l",
    "$l",
    ".pci.device",
    "(semver `1-a`)",
];

const FRAGMENTS: &[&str] = &[
    "{{", "{{", "}}", "}}", "{{- ", " -}}", "/*", "*/", " ", " ", "\n", "(", ")", "|", "\"", "`",
    "'", "\\", "é", ".", "$", ":=", ",", "-", "0x", "1", "e", "if ", "else ", "end", "range ",
    "block ", "list",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_call_gives_the_same_result_each_time(
        name in select(function_names()),
        arguments in prop::collection::vec(select(ARGUMENTS), 0..4),
    ) {
        let values = "{{ $l := splitList `` `ba` }}{{ $d := dict `` $l }}";
        let source = format!("{values}{{{{ {name} {} }}}}", arguments.join(" "));
        prop_assert_eq!(render(&source), render(&source));
    }

    #[test]
    fn any_source_renders_or_gives_one_line(
        fragments in prop::collection::vec(select(FRAGMENTS), 0..10),
    ) {
        if let Err(error) = render(&format!("{{{{{}}}}}", fragments.concat())) {
            prop_assert_eq!(error.to_string().lines().count(), 1);
        }
    }
}
