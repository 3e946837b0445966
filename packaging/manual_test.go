package packaging

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"tailor/agent/config"
	"tailor/bench/scenario"
	"tailor/internal/cgroupfs"
	"tailor/internal/settings"
)

var (
	codeBlock = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	codeSpan  = regexp.MustCompile("`[^`\n]*`")
	link      = regexp.MustCompile(`\]\(([^)#\s]*)(?:#([^)\s]*))?\)`)
	heading   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	// What a heading's anchor leaves out.
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

func pages(t *testing.T) []string {
	all, _ := filepath.Glob(top + "/*.md")
	docs, _ := filepath.Glob(top + "/docs/*.md")
	if len(docs) == 0 {
		t.Fatal("there is no manual")
	}
	return append(all, docs...)
}

func prose(t *testing.T, page string) string { return codeBlock.ReplaceAllString(read(t, page), "") }

func anchors(t *testing.T, page string) (all []string) {
	for _, match := range heading.FindAllStringSubmatch(prose(t, page), -1) {
		all = append(all, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return all
}

func TestLinks(t *testing.T) {
	readme := read(t, top+"/README.md")
	for _, page := range pages(t) {
		if name, _ := filepath.Rel(top, page); name != "README.md" && !strings.Contains(readme, "("+name+")") {
			t.Errorf("the README does not list %s", name)
		}
		for _, match := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(prose(t, page), ""), -1) {
			target, anchor := filepath.Join(filepath.Dir(page), match[1]), match[2]
			if match[1] == "" {
				target = page
			}
			switch _, err := os.Stat(target); {
			case strings.Contains(match[1], "://"):
			case err != nil:
				t.Errorf("%s: %v", page, err)
			case anchor != "" && !slices.Contains(anchors(t, target), anchor):
				t.Errorf("%s: %s has no heading for #%s", page, target, anchor)
			}
		}
	}
}

// loadExample tells what a YAML text is by its keys, and loads it as that. Other programs' need only parse.
func loadExample(t *testing.T, from, text string) (isConfig bool) {
	dir := t.TempDir()
	path := filepath.Join(dir, "example.yaml")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	var err error
	for document := range strings.SplitSeq(text, "\n---\n") {
		var keys map[string]any
		has := func(names ...string) bool {
			return slices.ContainsFunc(names, func(key string) bool { return keys[key] != nil })
		}
		switch keys, err = settings.Parse([]byte(document)); {
		case err != nil, has("apiVersion", "metadata", "scrape_configs", "groups"):
		case has("host"):
			_, err = scenario.Open(path)
		default:
			_, err = config.Load(path, nil, cgroupfs.Mounts{Unified: dir, CPUSet: dir, CPU: dir})
			isConfig = true
		}
		if err != nil {
			t.Errorf("%s: %v\n%s", from, err, text)
		}
	}
	return isConfig
}

func TestEveryExampleLoads(t *testing.T) {
	configs := 0
	for _, page := range pages(t) {
		for _, block := range codeBlock.FindAllStringSubmatch(read(t, page), -1) {
			if block[1] == "yaml" && loadExample(t, page, block[2]) {
				configs++
			}
		}
	}
	must(t, filepath.WalkDir(top+"/configs", func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".yaml" && loadExample(t, path, read(t, path)) {
			configs++
		}
		return err
	}))
	if configs < 3 {
		t.Errorf("only %d configs were found", configs)
	}
}
