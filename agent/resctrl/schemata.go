package resctrl

import (
	"fmt"
	"strconv"
	"strings"
)

// l3Masks holds a group's masks by resource and cache id.
type l3Masks map[string]map[int]uint64

// parseSchemata splits a schemata file into its L3 masks and the lines of all other resources.
func parseSchemata(text string) (masks l3Masks, others string, err error) {
	masks = l3Masks{}
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		resource, values, _ := strings.Cut(line, ":")
		if resource != "L3" && resource != "L3CODE" && resource != "L3DATA" {
			others += line + "\n"
			continue
		}
		masks[resource] = map[int]uint64{}
		for value := range strings.SplitSeq(values, ";") {
			var id int
			var mask uint64
			if _, err := fmt.Sscanf(value, "%d=%x", &id, &mask); err != nil {
				return nil, "", fmt.Errorf("schemata line %q: %w", line, err)
			}
			masks[resource][id] = mask
		}
	}
	return masks, others, nil
}

// appendChanges appends the command that turns the masks have into want, or nothing if they are equal.
func (f *FS) appendChanges(command []byte, have, want []uint64) []byte {
	for _, resource := range f.resources {
		start := len(command)
		for i, domain := range f.domains {
			if have[i] == want[i] {
				continue
			}
			if len(command) == start {
				command = append(append(command, resource...), ':')
			}
			command = append(strconv.AppendInt(command, int64(domain.id), 10), '=')
			command = append(strconv.AppendUint(command, want[i], 16), ';')
		}
		if len(command) > start {
			command[len(command)-1] = '\n'
		}
	}
	return command
}
